# The tests that need more than `make test` installs, and the long ones. For one part alone, TESTS replaces its selection.

.PHONY: test-lab test-long test-minio test-vm install-lab

# The VM keeps only one CPU busy, so the other parts run beside it.
test-lab: build-$(BUILD) test-inputs $(WHEEL) $(TOOLS) $(POSTGRES) target/lab/kernel/initramfs
	$(MAKE) --jobs 2 --keep-going test-vm test-long test-minio

test-long: build-$(BUILD) test-inputs $(WHEEL)
	$(ISOLATED) $(VENV)/bin/pytest -m long $(TESTS)

test-minio: build-$(BUILD) $(BASE) $(WHEEL) target/busybox $(TOOLS) $(POSTGRES)
	$(ISOLATED) $(VENV)/bin/pytest --minio --postgres $(or $(TESTS),@tests/lab/minio.txt)

# On a stock kernel with cgroup v2, in an emulated VM.
test-vm: build-$(BUILD) $(BASE) $(VENV)/installed target/lab/kernel/initramfs
	$(ISOLATED) tests/lab/run.sh $(TESTS)

install-lab: install-test
	@scripts/install.sh lab

target/lab/kernel/initramfs: tests/lab/kernel.sh tests/lab/init target/busybox | install-lab
	tests/lab/kernel.sh $(@D)
