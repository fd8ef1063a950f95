# The tests on a stock kernel with cgroup v2, in an emulated VM. TESTS replaces tests/lab/selection.txt.

.PHONY: test-lab install-lab

test-lab: build $(BASE) $(VENV)/installed target/lab/kernel/initramfs
	$(ISOLATED) tests/lab/run.sh $(TESTS)

install-lab: install-test
	@scripts/install.sh lab

target/lab/kernel/initramfs: tests/lab/kernel.sh tests/lab/init target/busybox | install-lab
	tests/lab/kernel.sh $(@D)
