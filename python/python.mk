# pip builds the Python package, and has this build make the libraries that it carries.
TESTS += tests/python/test_torch.py
EXTRA_DIST += \
	docs/python.md examples/torch_train.py pyproject.toml python/build_hook.py python/shardplan/__init__.py \
	python/shardplan/_commands.py python/shardplan/_library.py python/shardplan/_plan.py \
	python/shardplan/_model.py python/shardplan/_profiler.py \
	python/shardplan/py.typed python/shardplan/torch/__init__.py python/shardplan/torch/_batch.py \
	python/shardplan/torch/_draft.py python/shardplan/torch/_gradients.py \
	python/shardplan/torch/_lookup.py python/shardplan/torch/_memory.py \
	python/shardplan/torch/_model.py python/shardplan/torch/_modules.py \
	python/shardplan/torch/_optimizer.py python/shardplan/torch/_ranks.py \
	python/shardplan/torch/_reader.py python/shardplan/torch/_runtime.py \
	python/shardplan/torch/_shard.py python/shardplan/torch/_tensor.py \
	python/shardplan/torch/_threads.py python/shardplan/torch/_torchrec_modules.py \
	python/shardplan/torch/_torchrec_plans.py python/shardplan/torch/_torchrec_state.py \
	scripts/python-environment tests/python/cases/__init__.py tests/python/cases/__main__.py \
	tests/python/cases/faults.py tests/python/cases/loops.py tests/python/cases/modules.py \
	tests/python/cases/raw_ids.py tests/python/cases/serving.py \
	tests/python/cases/on_hosts.py tests/python/cases/rig.py tests/python/cases/state.py \
	tests/python/cases/with_torchrec.py tests/python/requirements.txt tests/python/test_torch.py \
	tests/support/hosts.py
