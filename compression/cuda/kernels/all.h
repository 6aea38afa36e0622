#pragma once

// A Run for each kind of Launch.
#include "gradwire/compression/cuda/kernels/buckets.h"
#include "gradwire/compression/cuda/kernels/take.h"
#include "gradwire/compression/cuda/kernels/weights.h"
