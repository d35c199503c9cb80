"""`make test-engines`: installs vLLM and SGLang for the CPU, then runs their tests.

The environments are kept in ~/.cache/xinf-tests. XINF_VLLM_PYTHON or XINF_SGLANG_PYTHON names one
to test instead, such as a GPU build.
"""

import os
import subprocess
import sys
from unittest.mock import patch

from tests.environments.builds import HOME, install_sglang, install_vllm
from xinf import settings
from xinf.errors import XinfError


def main():
    names = os.environ.setdefault("XINF_TEST_ENGINES", "vLLM,SGLang").lower().split(",")
    for engine, build in (("vllm", install_vllm), ("sglang", install_sglang)):
        if engine in map(str.strip, names) and not settings.engine_python(engine):
            with patch.dict(os.environ, XINF_HOME=str(HOME)):
                python = build()
            os.environ[settings.engine_python_variable(engine)] = str(python)
    suites = [
        "tests/contract/test_contract.py",
        "tests/contract/test_vision.py",
        "tests/environments/test_real_engines.py",
    ]
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *suites, *sys.argv[1:]])


try:
    main()
except (XinfError, subprocess.CalledProcessError) as error:
    sys.exit(str(error))
