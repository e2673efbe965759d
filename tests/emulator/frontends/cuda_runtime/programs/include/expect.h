#pragma once
#include <cstdio>
#include <cstdlib>

#define EXPECT(condition) \
    if (!(condition)) printf("line %d: %s is false\n", __LINE__, #condition), exit(99)
#define OK(call) EXPECT((call) == cudaSuccess)

void correct();
void mistakes();
