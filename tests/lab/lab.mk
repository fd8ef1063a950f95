# The tests that need more than `make test` installs, and the long ones. For one part alone, TESTS replaces its selection.

.PHONY: test-lab test-isolations test-long test-minio test-vm test-nodes test-kubernetes install-lab

# The VM keeps only one CPU busy, so the other parts run beside it.
test-lab: build-$(BUILD) test-inputs $(CLUSTER) target/$(BUILD)/image.tar target/lab/kernel/initramfs $(ISOLATIONS)
	$(MAKE) --jobs 2 --keep-going --assume-old=target/$(BUILD)/image.tar test-vm test-isolations test-long test-minio test-nodes test-kubernetes

test-long: build-$(BUILD) test-inputs $(WHEEL) $(ISOLATIONS)
	$(ISOLATED) $(VENV)/bin/pytest -m long $(TESTS)

# One suite for containers, gVisor and emulated microVMs.
test-isolations: build-$(BUILD) $(BASE) $(WHEEL) target/busybox $(ISOLATIONS)
	$(ISOLATED) $(VENV)/bin/pytest $(or $(TESTS),tests/lab/test_conformance.py tests/lab/test_isolations.py)

test-minio: build-$(BUILD) $(BASE) $(WHEEL) target/busybox $(TOOLS) $(POSTGRES)
	$(ISOLATED) $(VENV)/bin/pytest --minio --postgres $(or $(TESTS),@tests/lab/minio.txt)

# On a stock kernel with cgroup v2, in an emulated VM.
test-vm: build-$(BUILD) $(BASE) $(VENV)/installed target/lab/kernel/initramfs
	$(ISOLATED) tests/lab/run.sh $(TESTS)

# Nodes as plain processes, with a real API server for their Leases.
test-nodes: build-$(BUILD) $(CLUSTER)
	$(ISOLATED) $(VENV)/bin/pytest --minio $(or $(TESTS),tests/lab/test_nodes.py tests/lab/test_node_failures.py)

# The chart and the image, on two machines of a real Kubernetes.
test-kubernetes: target/$(BUILD)/image.tar $(CLUSTER)
	$(ISOLATED) $(VENV)/bin/pytest $(or $(TESTS),tests/lab/test_kubernetes.py)

$(KUBERNETES): | $(TOOLS)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		$(addsuffix =1.34,kubernetes-client kubernetes-node kubernetes-server) etcd kubernetes-helm
	@touch $@

# Unpacked, since installing them would start a service.
target/containerd/unpacked: | install-lab
	mkdir -p $(@D)
	cd $(@D) && apt-get download containerd containernetworking-plugins runc && for package in *.deb; do dpkg -x $$package .; done
	@touch $@

$(ISOLATIONS): tests/lab/isolations.sh | install-lab
	tests/lab/isolations.sh $(@D)

install-lab: install-test
	@scripts/install.sh lab

target/lab/kernel/initramfs: tests/lab/kernel.sh tests/lab/init target/busybox | install-lab
	tests/lab/kernel.sh $(@D)
