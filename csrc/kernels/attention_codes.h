// The KV cache's layout, and how queries, keys and values become 16-bit codes. If a block's bytes
// change, so must `cache_fingerprint` in Python, or the disk cache would misread older ones.

constexpr float kHeadLength = 46300;  // Of a query and of a key: the product fits in 32 bits.
// Of a query, key or value. Any two add up in 16 bits, which `add_two_dots` needs.
constexpr float kLargestCode = 16383;

INLINE size_t code_bytes(size_t head_size) { return kBlockSize * head_size * sizeof(int16_t); }
INLINE size_t half_bytes(size_t head_size) { return code_bytes(head_size) + kCacheScaleBytes; }

INLINE const uint8_t* keys_of(const AttentionTask& task, int query, int block) {
  return task.cache + task.queries[query].blocks[block] * task.block_stride;
}
INLINE size_t values_offset(const AttentionTask& task) {
  return task.rotated_size ? 0 : half_bytes(task.head_size);
}
INLINE const uint8_t* values_of(const AttentionTask& task, int query, int block) {
  return keys_of(task, query, block) + values_offset(task);
}
INLINE Floats scales_of(const uint8_t* half, size_t head_size) {
  return from_bits(load_words(half + code_bytes(head_size)));
}

// Queries, keys and values are mixed by a Hadamard matrix of 16, which spreads an outlier so that
// it does not set the scale. Mixing twice, or both sides of a product, multiplies by 16.
INLINE void mix_head(const float* head, int size, float* out, float factor) {
  for (int d = 0; d < size; d += kLanes) {
    const Floats x = load(head + d) * splat(factor);
    store(out + d,
          butterfly_lanes<8>(butterfly_lanes<4>(butterfly_lanes<2>(butterfly_lanes<1>(x)))));
  }
}

// Mixes and rounds a head, and returns its scale.
INLINE float round_head(const float* head, int size, float length, int16_t* codes) {
  alignas(64) float mixed[kMaxHeadSize];
  mix_head(head, size, mixed, 1);
  const float scale = short_scale(mixed, size, length, kLargestCode);
  store_shorts(codes, mixed, size, scale);
  return scale;
}

INLINE void write_key(const int16_t* codes, int size, float scale, uint8_t* half, int slot) {
  for (int d = 0; d < size; d += 2)
    write(half + (d * kBlockSize + 2 * slot) * 2, read<uint32_t>(codes + d));
  write(half + code_bytes(size) + slot * sizeof(float), scale);
}

void cache_head(const float* key, const float* value, int head_size, uint8_t* keys, int slot) {
  uint8_t* values = keys + half_bytes(head_size);
  int16_t key_codes[kMaxHeadSize], codes[kMaxHeadSize];
  float key_scale = round_head(key, head_size, kHeadLength, key_codes);
  float value_scale = round_head(value, head_size, kInfinity, codes);
  // An overflow is recorded in the key alone, since attention clamps the scales of values.
  key_scale += nan_unless_finite(value_scale);
  if (key_scale != key_scale) value_scale = 1;
  write_key(key_codes, head_size, key_scale, keys, slot);
  for (int d = 0; d < head_size; ++d)
    write(values + ((slot / 2 * head_size + d) * 2 + slot % 2) * 2, codes[d]);
  write(values + code_bytes(head_size) + slot * sizeof(float), value_scale);
}

// The two parts have their own scales, so that a long one costs the other no precision.
void cache_latent(const float* latent, int size, const float* rotated, int rotated_size,
                  uint8_t* keys, int slot) {
  int16_t codes[kMaxHeadSize], rotated_codes[kMaxRotatedSize];
  float scale = round_head(latent, size, kHeadLength, codes);
  float rotated_scale = round_head(rotated, rotated_size, kHeadLength, rotated_codes);
  rotated_scale += nan_unless_finite(scale);  // As above: the latent's scale is a value's too.
  if (rotated_scale != rotated_scale) scale = 1;
  write_key(codes, size, scale, keys, slot);
  write_key(rotated_codes, rotated_size, rotated_scale, keys + half_bytes(size), slot);
}

// One part of every query, with zeros behind its codes.
INLINE void round_queries(const AttentionTask& task, bool is_rotated, AttentionScratch& scratch) {
  const int size = is_rotated ? task.rotated_size : task.head_size;
  float* scales = is_rotated ? scratch.rotated_scales : scratch.q_scales;
  for (int i = 0; i < task.num_queries; ++i) {
    mix_head(is_rotated ? task.queries[i].rotated : task.queries[i].q, size,
             scratch.segment[i].sums, 1);
  }
  for (int i = 0; i < task.num_queries; ++i)
    scales[i] = short_scale(scratch.segment[i].sums, size, kHeadLength, kLargestCode);
  for (int i = 0; i < task.num_queries; ++i) {
    int16_t* codes = scratch.q[i] + (is_rotated ? kMaxHeadSize : 0);
    store_shorts(codes, scratch.segment[i].sums, size, scales[i]);
    store(reinterpret_cast<uint8_t*>(codes + size), splat_word(0));
    scales[i] *= task.scale / kLanes;
  }
}

INLINE void load_queries(const AttentionTask& task, AttentionScratch& scratch) {
  round_queries(task, false, scratch);
  scratch.has_q_starts = false;
  if (!task.rotated_size) return;
  round_queries(task, true, scratch);
  for (const uint8_t*& source : scratch.sources) source = nullptr;
}
