"""One module for each image source; `synthesis.factory` maps config classes to them."""
