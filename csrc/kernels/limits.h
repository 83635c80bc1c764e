// Loops that do nothing but read or multiply, so that benchmarks can tell what the machine allows.

float read_memory(const uint8_t* data, size_t bytes, int streams, bool prefetching) {
  const size_t stream_bytes = bytes / streams / sizeof(Words) * sizeof(Words);
  Words seen = splat_word(0);
  for (size_t offset = 0; offset < stream_bytes; offset += sizeof(Words)) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* line = data + stream * stream_bytes + offset;
      if (prefetching) prefetch(uintptr_t(line) + kLookaheadBytes / streams);
      seen = seen | load_words(line);
    }
  }
  return lane(sum_of_lanes(from_signed(seen)), 0);
}

float multiply_add(int64_t vectors) {
  constexpr int kSums = kFloatTileHeight;  // Enough to fill the pipelines, and no spills.
  const Floats factor = splat(1 / float(vectors));
  Floats sums[kSums];
  UNROLL for (int i = 0; i < kSums; ++i) sums[i] = lane_numbers() + splat(float(i));
  for (; vectors > 0; vectors -= kSums) {
    UNROLL for (int i = 0; i < kSums; ++i) sums[i] = fma(sums[i], factor, factor);
  }
  UNROLL for (int i = 1; i < kSums; ++i) sums[0] = sums[0] + sums[i];
  return lane(sum_of_lanes(sums[0]), 0);
}
