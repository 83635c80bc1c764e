// The two thin products of a LoRA adapter.

// Order: input i goes to lane i % 16, ascending, and the lanes fold by the fixed tree.
void project_down(const DownTask& task) {
  constexpr int kSide = kRegisters == 1 ? 4 : 2;
  const DownTask t = task;
  in_pieces<kSide>(0, t.num_rows, [&]<int kRows>(int row) {
    in_pieces<kSide>(0, t.rank, [&]<int kRanks>(int rank) {
      Floats sums[kRows][kRanks] = {};
      for (int i = 0; i < t.depth; i += kLanes) {
        UNROLL for (int r = 0; r < kRanks; ++r) {
          const Floats down = load(t.down + size_t(rank + r) * t.depth + i);
          UNROLL for (int m = 0; m < kRows; ++m) {
            sums[m][r] = fma(load(t.x + (row + m) * t.x_stride + i), down, sums[m][r]);
          }
        }
      }
      UNROLL for (int m = 0; m < kRows; ++m) {
        UNROLL for (int r = 0; r < kRanks; ++r) {
          t.out[(row + m) * t.out_stride + rank + r] = lane(sum_of_lanes(sums[m][r]), 0);
        }
      }
    });
  });
}

// Order: the ranks ascend, from the matmul's sum.
INLINE Floats add_adapter(Floats sum, const AdaptedRow& row, int panel) {
  const AdapterPanel& own = row.panels[panel];
  const float* projected = row.projected + own.first_rank;
  for (int r = 0; r < own.rank; ++r) sum = fma(load(own.up + r * kLanes), splat(projected[r]), sum);
  return sum;
}
