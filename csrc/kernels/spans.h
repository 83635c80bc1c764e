// Finds the blocks that neighbouring queries both read, so that a tile can load them once.

// The blocks of one segment that a query sees. Those below `shared` are also the previous query's.
struct Range {
  int begin, end, shared;
};

// Covers each query's range from `from` on, in order, by spans that neighbours have in common.
template <class Visit>
void visit_from(const Range* ranges, int first, int last, int from, const Visit& visit) {
  while (first < last) {
    int next = first + 1, to = ranges[first].end;
    if (to > from) {
      for (; next < last && smaller(ranges[next].end, ranges[next].shared) > from; ++next) {
        to = smaller(to, smaller(ranges[next].end, ranges[next].shared));
      }
      visit(first, next - first, from, to);
      visit_from(ranges, first, next, to, visit);
    }
    first = next;
  }
}

// Calls visit(first query, count, begin, end) until every range is covered.
template <class Visit>
INLINE void visit_spans(const Range* ranges, int first, int last, const Visit& visit) {
  int from = 0;
  for (int i = first; i < last; ++i) from = larger(from, ranges[i].begin);
  // Under a sliding window, some start before the others. A row's heads still go together.
  for (int i = first, next; i < last; i = next) {
    const int begin = ranges[i].begin, end = smaller(ranges[i].end, from);
    for (next = i + 1; next < last; ++next) {
      const Range& other = ranges[next];
      if (other.begin != begin || smaller(other.end, from) != end || other.shared < end) break;
    }
    if (begin < end) visit(i, next - i, begin, end);
  }
  visit_from(ranges, first, last, from, visit);
}
