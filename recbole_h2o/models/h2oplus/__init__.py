"""H2OPlus, which is neither paper's model. docs/h2oplus.md gives its equations."""

from recbole_h2o.models.h2oplus.model import H2OPlus

__all__ = ["H2OPlus"]
