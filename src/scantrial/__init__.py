"""How short and how cheap can this MRI scan be and still find the disease?"""

import lazy_loader

from scantrial.base.version import VERSION

__version__ = VERSION
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
