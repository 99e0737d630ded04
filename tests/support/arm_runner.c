/* Runs one kernel, compiled for Arm, on the memory of the Python process that started it.
 * A page is fetched through the pipes when it is first touched, and sent back at the end. */
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, MOST_PAGES = 16384 };
extern void KERNEL(uintptr_t control);
static uintptr_t touched[MOST_PAGES];
static int pages;

static void send(const void *data, size_t size) {
    if (write(1, data, size) != (ssize_t)size) _exit(2);
}

static void fetch(int number, siginfo_t *fault, void *context) {
    uintptr_t page = (uintptr_t)fault->si_addr & -(uintptr_t)PAGE;
    if (pages == MOST_PAGES) _exit(3);
    if (mmap((void *)page, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != (void *)page) _exit(4);
    send(&page, 8);
    for (ssize_t done = 0, got; done < PAGE; done += got)
        if ((got = read(0, (char *)page + done, PAGE - done)) <= 0) _exit(5);
    touched[pages++] = page;
}

int main(int count, char **arguments) {
    struct sigaction action = {.sa_sigaction = fetch, .sa_flags = SA_SIGINFO};
    uintptr_t end = 0;
    sigaction(SIGSEGV, &action, 0);
    KERNEL(strtoull(arguments[1], 0, 10));
    send(&end, 8);
    for (int i = 0; i < pages; i++) send((void *)touched[i], PAGE);
    return 0;
}
