"""Train, distill, sample and evaluate flow-matching models.

`__init__.pyi` lists the public names. They are imported on first use, so that `import flowzoo` loads no torch.
"""

import lazy_loader

from flowzoo.utils import logs as _logs  # noqa: F401 (a later import would override the application's logging setup)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
