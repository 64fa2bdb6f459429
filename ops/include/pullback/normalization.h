#pragma once

#include "pullback/tape.h"
