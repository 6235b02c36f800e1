# The kit that checks shardplan on a GPU machine.
EXTRA_DIST += \
	benchmarks/gpu-kit benchmarks/kit/check benchmarks/kit/environment.py \
	benchmarks/kit/layout.py benchmarks/kit/main_job.py benchmarks/kit/module_build.py \
	benchmarks/kit/pack.py benchmarks/kit/parts.py benchmarks/kit/probe.py benchmarks/kit/rebuild \
	benchmarks/kit/run benchmarks/kit/runner.py benchmarks/kit/sweep.py benchmarks/kit/timings.py \
	docs/gpu-kit.md tests/kit/mock_gpu.c tests/kit/rehearse tests/kit/test_kit.py
