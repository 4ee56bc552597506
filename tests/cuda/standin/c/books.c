// Named counters that only grow. books.py reads them before and after a step.
#include "standin.h"
#include <stdarg.h>

#define MOST_COUNTERS 1024
#define LONGEST_NAME 96

static struct {
    char name[LONGEST_NAME];
    double total;
} counters[MOST_COUNTERS];
static int counters_used;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void count(double amount, const char *format, ...) {
    char name[LONGEST_NAME];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);

    LOCKED(&mutex);
    int index = 0;
    while (index < counters_used && strcmp(counters[index].name, name)) index++;
    if (index == MOST_COUNTERS) {
        fputs("The CUDA stand-in has run out of counters. Raise MOST_COUNTERS.\n", stderr);
        abort();
    }
    if (index == counters_used) strcpy(counters[counters_used++].name, name);
    counters[index].total += amount;
}

// The name of a counter, or NULL after the last one.
const char *standin_counter(int index, double *total) {
    LOCKED(&mutex);
    if (index >= counters_used) return NULL;
    *total = counters[index].total;
    return counters[index].name;
}
