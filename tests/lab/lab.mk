# The tests that need more than `make test` installs. For either half alone, TESTS replaces its selection.

.PHONY: test-lab test-minio test-vm install-lab

# The VM keeps only one CPU busy, so the two run side by side.
test-lab: build-$(BUILD) $(BASE) $(WHEEL) $(TOOLS) target/lab/kernel/initramfs
	$(MAKE) --jobs 2 --keep-going test-minio test-vm

test-minio: build-$(BUILD) $(BASE) $(WHEEL) target/busybox $(TOOLS)
	$(ISOLATED) $(VENV)/bin/pytest --minio $(or $(TESTS),@tests/lab/minio.txt)

# On a stock kernel with cgroup v2, in an emulated VM.
test-vm: build-$(BUILD) $(BASE) $(VENV)/installed target/lab/kernel/initramfs
	$(ISOLATED) tests/lab/run.sh $(TESTS)

install-lab: install-test
	@scripts/install.sh lab

target/lab/kernel/initramfs: tests/lab/kernel.sh tests/lab/init target/busybox | install-lab
	tests/lab/kernel.sh $(@D)
