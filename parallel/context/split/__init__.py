"""A tensor that follows its tokens, with which any model runs on several ranks without code of its own."""
