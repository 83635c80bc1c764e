// Copies records between Python and C++, by field name, so that work can run without the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "ops/record.h"
#include "step/step.h"
#include "weights/packed_matrix.h"

namespace tokenmill {

Step read_step(nanobind::handle step);
Packing read_packing(nanobind::handle packing);
Record read_record(nanobind::handle name_and_fields);

// A list of tuples with the fields of tokenmill.engine.step.Drawn.
nanobind::object write_results(const std::vector<Drawn>& results);

}  // namespace tokenmill
