"""Loading a model, finding its parts, and noticing when its owner changes them."""
