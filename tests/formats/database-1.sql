BEGIN TRANSACTION;
CREATE TABLE characters (id INTEGER PRIMARY KEY AUTOINCREMENT, card TEXT NOT NULL, picture BLOB);
INSERT INTO "characters" VALUES(1,'{"spec": "chara_card_v2", "data": {"name": "Orla", "first_mes": "Mind the step."}}',NULL);
CREATE TABLE documents (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        kind TEXT NOT NULL,
        title TEXT NOT NULL,
        details TEXT NOT NULL,
        revision INTEGER NOT NULL DEFAULT 0,
        updated REAL NOT NULL,
        deleted INTEGER NOT NULL DEFAULT 0
    );
INSERT INTO "documents" VALUES(1,'chat','Orla','{"system": "", "user_name": "Finn", "persona": "", "character": 1}',0,1.79818218894245195386e+09,0);
INSERT INTO "documents" VALUES(2,'notebook','The sun','{"current": 2}',2,1.79818218894376182555e+09,0);
CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        chat INTEGER NOT NULL REFERENCES documents,
        role TEXT NOT NULL,
        text TEXT NOT NULL,
        details TEXT NOT NULL
    );
INSERT INTO "messages" VALUES(1,1,'assistant','Mind the step.','{"role":"assistant","versions":[{"text":"Mind the step.","run":null}],"current":0,"attachments":[],"imported":{}}');
INSERT INTO "messages" VALUES(2,1,'user','Any boats?','{"role":"user","versions":[{"text":"Any boats?","run":null}],"current":0,"attachments":[{"name":"t.txt","text":"six"}],"imported":{}}');
INSERT INTO "messages" VALUES(3,1,'assistant','No.','{"role":"assistant","versions":[{"text":"Nay.","run":null},{"text":"No.","run":{"model":"m","settings":{"seed":7},"tokens":[[9,"No.",-1.0]],"lead":"","forced":0}}],"current":1,"attachments":[],"imported":{}}');
CREATE TABLE nodes (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        notebook INTEGER NOT NULL REFERENCES documents,
        parent INTEGER NOT NULL,
        start INTEGER NOT NULL,
        removed INTEGER NOT NULL,
        text TEXT NOT NULL,
        run TEXT
    );
INSERT INTO "nodes" VALUES(1,2,0,0,0,'The sun',NULL);
INSERT INTO "nodes" VALUES(2,2,1,7,0,' rose','{"model":"m","settings":{"seed":7},"tokens":[[5," rose",-0.5]],"lead":"","forced":0}');
CREATE TABLE preferences (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "preferences" VALUES('settings','{"temperature": 0.8}');
CREATE INDEX messages_by_chat ON messages (chat, id);
CREATE INDEX nodes_by_notebook ON nodes (notebook, id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('characters',1);
INSERT INTO "sqlite_sequence" VALUES('documents',2);
INSERT INTO "sqlite_sequence" VALUES('messages',3);
INSERT INTO "sqlite_sequence" VALUES('nodes',2);
COMMIT;
PRAGMA user_version = 1;
