# `make demo`, `make demo DATA=folder` and `make test` each set up .venv by themselves.
PINNED := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED) -c '' 2>/dev/null && echo $(PINNED) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
# Named after its Python, so that an environment made by another one is rebuilt.
MADE := $(VENV)/made-by-$(shell $(PYTHON) -c 'import platform; print(platform.python_version())')

# A run is shown again only for the very files that it was made from.
ifdef DATA
DATA_ID := $(shell (realpath "$(DATA)"; ls -lRL "$$(realpath "$(DATA)")") 2>&1 | cksum | cut -d' ' -f1)
RUN ?= $(shell run="runs/$$(basename "$(DATA)")"; \
	[ ! -e "$$run" ] || [ -e "$$run/.data-$(DATA_ID)" ] || run="$$run-$(DATA_ID)"; echo "$$run")
endif
RUN ?= runs/demo
RUN := $(RUN)

.PHONY: demo test lint install

# A finished run is kept, and an interrupted one resumes.
demo: install
	@[ -e "$(RUN)/metrics.json" ] || { mkdir -p "$(RUN)"; touch "$(RUN)/.data-$(DATA_ID)"; }
	@[ -z "$(DATA)" ] || [ -e "$(RUN)/.data-$(DATA_ID)" ] || \
		{ echo "error: $(RUN) was made from other data. Choose another RUN." >&2; exit 1; }
	[ -e "$(RUN)/metrics.json" ] || $(BIN)/mmdet-uncertainty fit $(if $(DATA),"$(DATA)") --work-dir "$(RUN)"
	$(BIN)/mmdet-uncertainty predict "$(RUN)" "$(RUN)/labels/val.json" --out "$(RUN)/predictions"
	@echo "Look at $(RUN)/predictions/pictures and $(RUN)/report.html."

test: $(VENV)/has-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/has-lite

$(MADE):
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)
	touch $@

# MMDetection asks for the OpenCV build with windows, which cannot load on a server with no libGL.
$(VENV)/has-%: $(MADE) setup.cfg
	$(BIN)/python -m pip install --editable '.[lite,$*]'
	$(BIN)/python -c 'import cv2' 2>/dev/null || \
		$(BIN)/python -m pip install --force-reinstall --no-deps opencv-python-headless
	touch $@
