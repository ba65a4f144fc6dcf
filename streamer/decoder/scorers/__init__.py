"""The models that assign a cost to each word: ngram, dbn and neural."""
