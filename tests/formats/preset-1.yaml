tiller_preset: 1
temperature: 0.8
banned_strings:
- café
