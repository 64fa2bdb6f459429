#pragma once

#define PULLBACK_LINALG_KERNELS(X)
