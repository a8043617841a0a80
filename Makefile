# `make demo`, `make demo DATA=folder` and `make test` each set up .venv by themselves.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUN ?= runs/$(if $(DATA),$(shell basename "$(DATA)"),demo)

.PHONY: demo test lint install

# A finished run is kept, and an interrupted one resumes.
demo: install
	test -e "$(RUN)/metrics.json" || $(BIN)/mmdet-uncertainty fit $(if $(DATA),"$(DATA)") --work-dir "$(RUN)"
	$(BIN)/mmdet-uncertainty predict "$(RUN)" "$(RUN)/labels/val.json" --out "$(RUN)/predictions"
	@echo "Look at $(RUN)/predictions/pictures and $(RUN)/report.html."

test: install
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/installed

# MMDetection asks for the OpenCV build with windows, which cannot load on a server with no libGL.
$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[lite,test,lint]'
	$(BIN)/python -c 'import cv2' 2>/dev/null || \
		$(BIN)/python -m pip install --force-reinstall --no-deps opencv-python-headless
	touch $@
