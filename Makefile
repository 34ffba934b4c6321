# Everything but `build` and `lint` needs root and Debian 12. docs/contributing.md has the details.

HOST := $(shell rustc --print host-tuple)
export BERTH_TOOLS ?= $(CURDIR)/target/tools
export BERTH_BIN_DIR := $(CURDIR)/target/$(HOST)/release

# Always the whole workspace, so that features unify and each dependency is compiled once.
CARGO_TEST := cargo test --locked --workspace
IN_VM := --config 'target.$(HOST).runner="$(CURDIR)/scripts/vm"'
# The test programs of some packages, as cargo's arguments.
suites = $(addprefix --test=,$(basename $(notdir \
	$(wildcard $(1:=/tests/*.rs)) $(patsubst %/main.rs,%,$(wildcard $(1:=/tests/*/main.rs))))))

.PHONY: build test lint test-unit test-node test-integration test-vm test-liqo test-real test-install fuzz soak demo bench image dist manifest
.NOTPARALLEL:

build:
	cargo build --locked --release
	mkdir -p target/release
	ln -sf ../$(HOST)/release/berth ../$(HOST)/release/berth-agent target/release/

image: build
	rm -rf target/notices
	install/notices.sh target/notices
	NOTICES=target/notices install/image/build.sh $(BERTH_BIN_DIR) target/berth-image.tar

dist: build
	install/dist.sh $(BERTH_BIN_DIR) dist

manifest:
	install/render.sh >install/berth.yaml.tmp
	mv install/berth.yaml.tmp install/berth.yaml

test: lint test-unit test-node test-integration test-vm test-liqo

lint:
	scripts/tools base deny
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	scripts/with-tools shellcheck .ci/run scripts/* $$(find install -name '*.sh')
	if test -e "$(BERTH_TOOLS)/deny.done"; then \
	"$(BERTH_TOOLS)/deny/bin/cargo-deny" --locked --workspace check licenses bans sources; \
	else echo 'SKIPPED: cargo deny. Put it or micromamba on PATH to run it.'; fi

test-unit:
	scripts/tools base cni
	$(CARGO_TEST) --lib --bins $(call suites,conflist dataplane cni-plugin node-agent)

# These mostly wait, so more of them run at once than there are cores.
test-node: build
	scripts/tools base cni
	$(CARGO_TEST) $(call suites,tests) -- --test-threads=4

test-integration: build
	scripts/tools base cni containerd kubernetes
	if test -e "$(BERTH_TOOLS)/kubernetes.done"; then \
	$(CARGO_TEST) $(filter-out --test=liqo,$(call suites,integration)); else \
	$(CARGO_TEST) $(filter-out --test=cluster --test=liqo,$(call suites,integration)) -- --skip=kubernetes && \
	echo 'SKIPPED: the Kubernetes and Helm tests. Put micromamba on PATH to run them.'; fi

test-vm: build
	scripts/tools base cni vm
	$(CARGO_TEST) $(IN_VM) --test=plugin -- --include-ignored --skip=stand_ins:: --skip=exhaustively
	$(CARGO_TEST) $(IN_VM) --test=agent -- --ignored in_vm
	$(CARGO_TEST) $(IN_VM) --test=agent -- --ignored in_own_vm --test-threads=1

test-liqo: build
	scripts/tools base cni kubernetes vm
	if test -e "$(BERTH_TOOLS)/kubernetes.done"; then $(CARGO_TEST) --test=liqo; \
	else echo 'SKIPPED: the Liqo test. Put micromamba on PATH to run it.'; fi

# Not a part of `test`. docs/compatibility.md says what the folder must hold.
test-real: build
	@test -d "$(BERTH_REAL_PRIMARIES)" || \
	{ echo 'Set BERTH_REAL_PRIMARIES to a folder of flannel, Calico and Liqo programs.' >&2; exit 1; }
	scripts/tools base cni containerd kubernetes vm
	$(CARGO_TEST) --test=real -- --test-threads=1 --nocapture $(ARGS)
	$(CARGO_TEST) --test=liqo -- --ignored --test-threads=1 --nocapture $(ARGS)

# Not a part of `test`: `cargo install` makes a release build of its own, from the last commit.
test-install:
	scripts/tools base cni
	$(CARGO_TEST) --test=install -- --ignored cargo_installs

# Not a part of `test`, which replays the seeds. Needs cargo-fuzz and a C++ compiler.
FUZZ_TARGETS ?= $(notdir $(wildcard fuzz/seeds/*))
FUZZ_SECONDS ?= 150
fuzz:
	set -e; cd fuzz; for target in $(FUZZ_TARGETS); do \
	mkdir -p ../target/fuzz/corpus/$$target; \
	cargo fuzz run --dev --sanitizer none --features libfuzzer --target-dir ../target/fuzz \
	$$target ../target/fuzz/corpus/$$target seeds/$$target -- -dict=words.dict -max_len=8192 \
	-max_total_time=$(FUZZ_SECONDS) -rss_limit_mb=1024 -timeout=60 $(ARGS); done

# Half an hour of churn against one agent, or BERTH_SOAK_SECONDS.
soak: build
	scripts/tools base cni
	$(CARGO_TEST) --test=agent -- --ignored --nocapture soak::

demo: build
	scripts/tools base cni containerd
	cargo build --locked --workspace --bin demo --bin lab-pod
	target/$(HOST)/debug/demo $(ARGS)

bench: build
	scripts/tools base cni containerd kubernetes
	cargo build --locked --workspace --bin bench --bin lab-pod
	target/$(HOST)/debug/bench $(ARGS)
