"""These linear layers multiply in FP8, and this norm and activation cast for them."""
