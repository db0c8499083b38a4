"""Objects that the package knows by their identity, which a pickle must therefore keep."""

import pkgutil
import sys
from typing import SupportsIndex


class ByName:
    """An instance that is one of the package's constants is pickled and copied as its name."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple:
        for module in [name for name in sys.modules if name.startswith("numpyro_ibp.")]:
            for name, value in vars(sys.modules[module]).items():
                if value is self:
                    return pkgutil.resolve_name, (f"{module}:{name}",)
                if isinstance(value, ByName) and getattr(value, "robust", None) is self:
                    return pkgutil.resolve_name, (f"{module}:{name}.robust",)
        return super().__reduce_ex__(protocol)
