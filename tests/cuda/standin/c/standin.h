// What the parts of the stand-in share. Everything else that they define is declared by NVIDIA's own headers.
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The whole library is preloaded, so any name that it exported could replace another library's.
#pragma GCC visibility push(hidden)

// books.c: counters, whose names are paths such as "flops/bf16".
void count(double amount, const char *format, ...) __attribute__((format(printf, 2, 3)));

// machine.c: the node that the environment describes.
#define CARD_NAME "NVIDIA H100 80GB HBM3"
#define CARD_BYTES 85029158912UL
#define MOST_CARDS 16
double setting(const char *variable, double otherwise);
int card_count(void);
const char *driver_release(void);
int driver_cuda_version(void);

// device.c
int current_device(void);
cudaError_t fail(cudaError_t error);

// streams.c: virtual time.
void enqueue(cudaStream_t stream, const char *kind, double seconds);
void drain_device(void);

#pragma GCC visibility pop

// Holds a mutex until the enclosing block ends.
#define LOCKED(mutex) \
    pthread_mutex_t *held __attribute__((cleanup(unlock), unused)) = (pthread_mutex_lock(mutex), mutex)
static inline void unlock(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }
