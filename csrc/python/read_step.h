// Copies a tokenmill.engine.step.Step out of Python, so that it can run without the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "step.h"

namespace tokenmill {

Step read_step(nanobind::handle step);

}  // namespace tokenmill
