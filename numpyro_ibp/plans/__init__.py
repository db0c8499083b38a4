"""An iteration on a whole model: the tuned plan, the plans for any model, and their starts."""
