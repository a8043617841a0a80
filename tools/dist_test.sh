#!/usr/bin/env bash
usage="usage: $0 CONFIG CHECKPOINT PROCESSES [test.py's options]"
exec bash "$(dirname "$0")/launch.sh" "${3:?$usage}" test.py "$1" "$2" "${@:4}"
