# What takes too long for every change, and is run before a release. TESTS adds to pytest's arguments.

.PHONY: test-packages test-machine test-schema soak fuzz

test-packages: target/$(BUILD)/hibernal.deb target/$(BUILD)/image.tar $(BASE) $(WHEEL) target/archive/made target/installed/bin/hibernal
	$(ISOLATED) $(VENV)/bin/pytest tests/trials/test_packages.py $(TESTS)

target/archive/made: tests/trials/archive.sh $(BASE) | install-test
	tests/trials/archive.sh $(BASE) $(@D)
	@touch $@

# From the last commit, and outside the namespaces, since it downloads. It builds from nothing each time, as cargo
# would take what it had built from another commit for fresh.
.PHONY: target/installed/bin/hibernal
target/installed/bin/hibernal: | install-run
	cargo install --locked --force $(if $(filter debug,$(BUILD)),--debug) --git file://$(CURDIR) hibernal --root target/installed

# Debian with systemd and the package, in an emulated VM whose power is cut.
test-machine: target/$(BUILD)/hibernal.deb target/lab/debian.img target/busybox $(BASE) $(WHEEL)
	$(ISOLATED) $(VENV)/bin/pytest tests/trials/test_machine.py --capture=no $(TESTS)

target/lab/debian.img: tests/trials/debian.sh target/system.tar target/lab/kernel/initramfs
	$(SUDO) env DEBIAN_MIRROR="$$(scripts/debian-mirror.sh)" tests/trials/debian.sh $@

test-schema: build-$(BUILD) target/schemathesis target/busybox $(BASE) $(WHEEL)
	$(ISOLATED) $(VENV)/bin/pytest tests/trials/test_schema.py $(TESTS)

target/schemathesis: | install-test
	python3 -m venv $@.d
	$@.d/bin/pip install --quiet schemathesis==4.32.5
	ln -s schemathesis.d/bin/schemathesis $@

soak: build-$(BUILD) target/busybox $(BASE) $(WHEEL)
	$(ISOLATED) $(VENV)/bin/pytest tests/trials/test_soak.py --capture=no $(TESTS)

# FUZZ picks targets by a part of their names.
fuzz: | install-run
	@scripts/install.sh fuzz
	tests/trials/fuzz.sh build
	$(ISOLATED) tests/trials/fuzz.sh run $(or $(FUZZ_SECONDS),60) $(FUZZ)
