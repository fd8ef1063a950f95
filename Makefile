# Each target installs what it needs. What needs root goes through sudo; the compiler does not.

export PATH := $(CURDIR)/target/node/bin:$(HOME)/.cargo/bin:$(PATH):/usr/sbin:/sbin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env "PATH=$(PATH)")
VENV := target/venv
BASE := target/base.tar
# What the tests run. An optimised build takes as long to compile as they take to run.
export BUILD ?= debug
WHEEL := target/wheel/installed
TOOLS := target/tools/installed
POSTGRES := target/postgres/unpacked
KUBERNETES := target/kubernetes/installed
ISOLATIONS := target/isolations/unpacked
CLUSTER := $(KUBERNETES) target/containerd/unpacked target/busybox $(BASE) $(WHEEL) $(TOOLS) $(POSTGRES)
ISOLATED := $(SUDO) scripts/isolated.sh

.PHONY: run build build-debug build-release image packages wheel test test-rust test-inputs lint bench install-run install-test

run: build $(BASE)
	@$(SUDO) scripts/run.sh target/release/hibernal $(BASE)

build: build-release

# The server looks for CRIU beside its own program.
build-debug build-release: build-%: target/criu | install-run
	cargo build $(if $(filter release,$*),--release) --locked --workspace
	install --compare target/criu target/$*/criu

image: target/release/image.tar

packages: target/release/hibernal.deb image

# It makes hibernal.tar.gz too.
target/%/hibernal.deb: build-%
	@scripts/install.sh package
	deploy/package/build.sh $(@D)

target/%/image.tar: build-% target/system.tar
	@scripts/install.sh image
	$(SUDO) deploy/image.sh target/system.tar $(@D) $@

target/system.tar: deploy/system.sh target/criu | install-run
	$(SUDO) env DEBIAN_MIRROR="$$(scripts/debian-mirror.sh)" deploy/system.sh $@

# Downloads run beside the compiler.
test: $(WHEEL) target/criu $(POSTGRES)
	$(MAKE) --jobs 2 alone-test-rust alone-test-inputs
	$(if $(TESTS),$(ISOLATED) $(VENV)/bin/pytest $(TESTS),$(MAKE) --jobs 2 --keep-going --output-sync=none lane-1 lane-2)

alone-test-rust alone-test-inputs: alone-%:
	MAKEFLAGS= $(MAKE) $*

test-rust: lint build-$(BUILD) $(POSTGRES)
	cargo test $(if $(filter release,$(BUILD)),--release) --locked --workspace

test-inputs: $(BASE) target/busybox tests/js/node_modules target/langgraph target/osb target/registry target/mirror/made

# The tests wait much, so two halves run side by side, each in namespaces of its own.
lane-%:
	$(ISOLATED) $(VENV)/bin/pytest --lane $*/2 -m "not long"

lint: install-test $(WHEEL) target/tsc/installed
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	target/tsc/node_modules/.bin/tsc --project crates/api/console

bench: build $(BASE) $(VENV)/installed target/busybox target/docker/unpacked target/workshop.tar $(CLUSTER) $(ISOLATIONS) image
	$(ISOLATED) env BUILD=release PYTHONPATH=tests $(VENV)/bin/python -m bench $(ROWS)

# What it has to compile is zstd, which cargo has fetched.
target/workshop.tar: bench/workshop.sh target/mirror/made | build
	$(SUDO) bench/workshop.sh $@ $(lastword $(wildcard $(or $(CARGO_HOME),$(HOME)/.cargo)/registry/src/*/zstd-sys-*/zstd/lib))

install-run:
	@scripts/install.sh run

install-test: install-run
	@scripts/install.sh test

$(BASE): templates/base.sh | install-run
	@mkdir -p $(@D)
	$(SUDO) env DEBIAN_MIRROR="$$(scripts/debian-mirror.sh)" templates/base.sh $@

target/criu: scripts/build-criu.sh | install-run
	@scripts/install.sh criu
	scripts/build-criu.sh $@

# Unpacked, since installing it would remove the BusyBox that the machine may boot with.
target/busybox: | install-test
	mkdir -p $@.d
	cd $@.d && apt-get download busybox-static && dpkg -x busybox-static_*.deb .
	cp "$$(find $@.d -type f -path '*/bin/busybox')" $@ && rm -r $@.d

# Unpacked, since installing it would start a service.
target/registry: | install-test
	mkdir -p $@.d
	cd $@.d && apt-get download docker-registry && dpkg -x docker-registry_*.deb .
	cp $@.d/usr/bin/docker-registry $@ && rm -r $@.d

# Unpacked, since installing it would start a service.
$(POSTGRES): | install-test
	mkdir -p $(@D)
	cd $(@D) && apt-get download $$(apt-cache depends postgresql | grep -o 'postgresql-[0-9]\+') && dpkg -x *.deb .
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get satisfy -y -qq --no-install-recommends \
		"$$(dpkg-deb --field $(@D)/*.deb Depends | tr , '\n' | grep '^ *lib' | grep -v llvm | paste -sd ,)"
	@touch $@

target/mirror/made: tests/mirror.sh templates/code-interpreter-v1/requirements.txt $(BASE) | $(VENV)/installed
	$(SUDO) tests/mirror.sh $(@D)
	@$(SUDO) touch $@

$(VENV)/installed: tests/requirements.txt examples/langgraph_agent/requirements.txt | install-test
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(addprefix --requirement ,$^)
	@touch $@

wheel: $(WHEEL)

$(WHEEL): $(VENV)/installed python/pyproject.toml $(wildcard python/hibernal/*.py)
	rm -rf $(@D)
	$(VENV)/bin/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir $(@D) ./python
	$(VENV)/bin/pip install --quiet --no-deps --force-reinstall $(@D)/*.whl
	@touch $@

# For the Python of the base template.
target/langgraph: examples/langgraph_agent/requirements.txt | $(VENV)/installed
	rm -rf $@
	$(VENV)/bin/pip install --quiet --python-version 3.11 --only-binary :all: --target $@ --requirement $<

# It cannot share an environment with E2B's SDK.
target/osb: | install-test
	python3 -m venv $@.d
	$@.d/bin/pip install --quiet opensandbox-cli==1.1.1 opensandbox==1.3.0
	ln -s osb.d/bin/osb $@

# It only checks the console's types. Nothing is built with it.
target/tsc/installed: | install-test
	npm install --prefix $(@D) --no-audit --no-fund typescript@7.1.2
	@touch $@

tests/js/node_modules: tests/js/package.json | install-test
	cd tests/js && npm install --no-package-lock --no-audit --no-fund
	@touch $@

# Unpacked and not installed, so that the machine gains no service and keeps any Docker that it has.
target/docker/unpacked: | install-test
	@scripts/install.sh bench
	mkdir -p $(@D)
	cd $(@D) && apt-get download docker.io containerd runc && for package in *.deb; do dpkg -x $$package .; done
	@touch $@

$(TOOLS):
	@command -v micromamba >/dev/null || { echo "MinIO, restic and rclone come from conda-forge; install micromamba" >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge minio-server rclone restic
	@touch $@

include tests/lab/lab.mk
include tests/trials/trials.mk
