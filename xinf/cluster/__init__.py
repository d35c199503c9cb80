"""The supervisor, the workers and the model processes, and how they talk."""

import sys
from types import ModuleType

# xoscar imports these serializers, which nothing here needs, and they import pandas and scipy. That
# would cost every process 0.6 s and 50 MB.
for _name in ("xoscar.serialization.cuda", "xoscar.serialization.scipy"):
    sys.modules.setdefault(_name, ModuleType(_name))
