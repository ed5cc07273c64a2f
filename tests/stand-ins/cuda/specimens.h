// What the programs that test the stand-in itself share.
#pragma once

#include <unistd.h>

#include <cstdio>

#include "language.h"
#include "launch.h"

#define EXPECT(condition) ((condition) ? void() : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

#define SPECIMEN(name) std::make_pair(#name, device::name)
