"""Looking at a call before it runs, and choosing its kernel."""

from arrayops._plans.listing import kernels, layouts
from arrayops._plans.planning import Plan, plan
from arrayops._plans.specs import Spec

__all__ = ["Plan", "Spec", "kernels", "layouts", "plan"]
