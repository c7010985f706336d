"""Every choice that is made by measuring: ranges, repairs and the layers to keep in float."""
