#!/usr/bin/env bash
usage="usage: $0 CONFIG PROCESSES [train.py's options]"
exec bash "$(dirname "$0")/launch.sh" "${2:?$usage}" train.py "$1" "${@:3}"
