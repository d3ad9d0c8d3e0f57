/* gloo's polling thread tries a connection's lock, and tries again at once if that fails. With more processes than
 * cores the holder is often not running, so it spins for whole time slices: a fifth of a training test's CPU time.
 * With this library preloaded, that one thread sleeps until the lock is free, and gives up after a short while. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

enum { WAIT_NANOSECONDS = 2000000, SECOND = 1000000000 };

int pthread_mutex_trylock(pthread_mutex_t *lock) {
    static int (*original)(pthread_mutex_t *);
    if (!original) original = dlsym(RTLD_NEXT, "pthread_mutex_trylock");
    int result = original(lock);
    char thread[16];
    if (result != EBUSY || prctl(PR_GET_NAME, thread) || strcmp(thread, "gloo_tcp_loop")) return result;

    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_sec += (end.tv_nsec + WAIT_NANOSECONDS) / SECOND;
    end.tv_nsec = (end.tv_nsec + WAIT_NANOSECONDS) % SECOND;
    return pthread_mutex_timedlock(lock, &end) ? EBUSY : 0;
}
