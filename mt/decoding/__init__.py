"""Search, the engines that run a decoder step, and the Translator."""
