@echo off
rem Double-click this file to start Tiller. It passes any flags on to start.py.
setlocal
set "PYTHON="
rem Each is run, not just looked for, because the python.exe that Windows comes with only leads to its store.
call :try py -3
call :try python
call :try "%~dp0.venv\Scripts\python.exe"
call :try uv run --no-project --python 3.13 python
if not defined PYTHON (
  echo Tiller needs Python. Install it from https://www.python.org/downloads/ and start this file again.
  pause
  exit /b 1
)
%PYTHON% "%~dp0start.py" %*
set "STATUS=%ERRORLEVEL%"
rem The window stays open after an error, so that the message can be read.
if not "%STATUS%"=="0" if not "%STATUS%"=="130" pause
exit /b %STATUS%

:try
if defined PYTHON exit /b
%* -c "import sys; sys.exit(sys.hexversion < 0x03080000)" >nul 2>nul
if "%ERRORLEVEL%"=="0" set PYTHON=%*
exit /b
