// A cable with a latency, for kernels without netem: `delay MICROSECONDS` makes the TUN devices
// `near` and `far`, and gives each packet of one to the other so much later.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { QUEUE = 4096, MTU = 9000 };

static struct {
  long due;
  int to, size;
  char bytes[MTU];
} queue[QUEUE];

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static struct pollfd device(const char *name) {
  struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
  strcpy(request.ifr_name, name);
  int fd = open("/dev/net/tun", O_RDWR);
  if (fd < 0 || ioctl(fd, TUNSETIFF, &request)) perror("cannot make a TUN device"), exit(1);
  return (struct pollfd){.fd = fd, .events = POLLIN};
}

int main(int count, char **arguments) {
  struct pollfd ends[] = {device("near"), device("far")};
  prctl(PR_SET_TIMERSLACK, 1);
  puts("made"), fflush(stdout);
  for (long first = 0, last = 0, delay = 1000 * atol(arguments[1]);;) {
    long wait = first < last ? queue[first % QUEUE].due - now() : 999999999;
    ppoll(ends, 2, &(struct timespec){.tv_nsec = wait > 0 ? wait : 0}, NULL);
    for (int end = 0; end < 2; ++end) {
      if (!(ends[end].revents & POLLIN) || last - first == QUEUE) continue;
      typeof(*queue) *packet = &queue[last++ % QUEUE];
      packet->size = read(ends[end].fd, packet->bytes, MTU);
      packet->due = now() + delay, packet->to = ends[!end].fd;
    }
    for (; first < last && queue[first % QUEUE].due <= now(); ++first) {
      typeof(*queue) *packet = &queue[first % QUEUE];
      if (write(packet->to, packet->bytes, packet->size) < 0) continue;  // Its end is down.
    }
  }
}
