"""Models that turn a text into a vector: the encoders, and decoders without their output layer."""
