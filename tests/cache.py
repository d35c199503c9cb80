from pathlib import Path

# Compiled kernels and check verdicts, shared by all tests so that only one launch pays.
SHARED_CACHE = Path(__file__).parent.parent / ".xinf_cache"
