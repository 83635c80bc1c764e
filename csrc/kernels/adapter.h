// The two thin products of a LoRA adapter.

// Order: input i goes to lane i % 16, ascending, and the lanes fold by the fixed tree.
void project_down(const DownTask& task) {
  constexpr int kSide = kRegisters == 1 ? 4 : 2;
  const DownTask t = task;
  in_pieces<kSide>(0, t.num_rows, [&]<int kRows>(int row) {
    in_pieces<kSide>(0, t.rank, [&]<int kRanks>(int rank) {
      Floats sums[kRows][kRanks] = {};
      const float* rows[kRows];
      UNROLL for (int m = 0; m < kRows; ++m) rows[m] = t.x + t.rows[row + m] * t.x_stride;
      for (int i = 0; i < t.depth; i += kLanes) {
        Floats x[kRows];
        UNROLL for (int m = 0; m < kRows; ++m) x[m] = load(rows[m] + i);
        UNROLL for (int r = 0; r < kRanks; ++r) {
          const Floats down = load(t.down + size_t(rank + r) * t.depth + i);
          prefetch(uintptr_t(t.down + size_t(rank + r) * t.depth + i) +
                   kRanks * t.depth * sizeof(float));
          UNROLL for (int m = 0; m < kRows; ++m) sums[m][r] = fma(x[m], down, sums[m][r]);
        }
      }
      UNROLL for (int m = 0; m < kRows; ++m) {
        UNROLL for (int r = 0; r < kRanks; ++r) {
          t.out[t.rows[row + m] * t.out_stride + rank + r] = lane(sum_of_lanes(sums[m][r]), 0);
        }
      }
    });
  });
}

// Order: the ranks ascend, from the matmul's sum. The rows have one adapter.
template <int kRows, int kPanels>
INLINE void project_up(const AdaptedRow* rows, const AdapterPanel* panels, float* sums) {
  const int rank = panels->rank;
  const uintptr_t ahead = 4 * rank * sizeof(Floats);  // Two strips.
  Floats kept[kRows][kPanels];
  UNROLL for (int m = 0; m < kRows; ++m) {
    UNROLL for (int p = 0; p < kPanels; ++p) kept[m][p] = load(sums + m * kStripWidth + p * kLanes);
  }
  KEEP_LOOP for (int r = 0; r < rank; ++r) {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      const Floats up = load(panels[p].up + r * kLanes);
      prefetch(uintptr_t(panels[p].up + r * kLanes) + ahead);
      UNROLL for (int m = 0; m < kRows; ++m) {
        kept[m][p] = fma(up, splat(rows[m].projected[panels[p].first_rank + r]), kept[m][p]);
      }
    }
  }
  UNROLL for (int m = 0; m < kRows; ++m) {
    UNROLL for (int p = 0; p < kPanels; ++p) store(sums + m * kStripWidth + p * kLanes, kept[m][p]);
  }
}

// `sums` is [count][32].
NOINLINE void add_adapters(const AdaptedRow* rows, int count, int first_panel, float* sums) {
  for (int first = 0, end; first < count; first = end) {
    for (end = first + 1; end < count && rows[end].panels == rows[first].panels;) ++end;
    if (!rows[first].panels) continue;
    const AdapterPanel* panels = rows[first].panels + first_panel;
    in_pieces<kRegisters == 1 ? 6 : 2>(first, end, [&]<int kRows>(int row) {
      float* own = sums + row * kStripWidth;
      if (panels[0].rank == panels[1].rank) return project_up<kRows, 2>(rows + row, panels, own);
      KEEP_LOOP for (int p = 0; p < 2; ++p)
          project_up<kRows, 1>(rows + row, panels + p, own + p * kLanes);
    });
  }
}
