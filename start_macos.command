#!/bin/sh
# Double-click this file to start Tiller. It passes any flags on to start.py.
folder=$(dirname "$0")
for name in python3 /opt/homebrew/bin/python3 /usr/local/bin/python3 "$folder/.venv/bin/python"; do
  python=$(command -v "$name") || continue
  # Without Xcode's tools, the python3 that macOS comes with only offers to install them.
  if [ "$python" = /usr/bin/python3 ] && ! xcode-select -p >/dev/null 2>&1; then continue; fi
  if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; then
    exec "$python" "$folder/start.py" "$@"
  fi
done
if command -v uv >/dev/null; then
  exec uv run --no-project --python 3.13 python "$folder/start.py" "$@"
fi
echo "Tiller needs Python. Install it from https://www.python.org/downloads/ and start this file again." >&2
exit 1
