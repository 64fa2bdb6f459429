// Convolution and pooling together. Version 0.1 declared both here, and its programs still build.
#pragma once

#include "pullback/conv.h"
#include "pullback/pooling.h"
