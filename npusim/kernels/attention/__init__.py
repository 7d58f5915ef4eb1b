"""Flash attention: the Cube makes scores and weighted values, and the vector cores the softmax between them."""
