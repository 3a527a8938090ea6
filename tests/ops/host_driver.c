// Runs one call of the host kernel where Python cannot, as under qemu-user.
//
// The arguments are a number of workers, a file, and places in it. The file is the call's memory, with the call first.
// Its pointers are offsets, at those places.
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int add_node(int node, const int32_t *cores, int core_count, int workers);
int start_experts(const void *call);
void finish_experts(void);

int main(int count, char **arguments) {
  int file = open(arguments[2], O_RDWR);
  char *memory = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  for (int index = 3; index < count; index++) *(uintptr_t *)(memory + atol(arguments[index])) += (uintptr_t)memory;
  add_node(0, NULL, 0, atoi(arguments[1]));
  int failed = start_experts(memory);
  finish_experts();
  return failed;
}
