/* All that a container needs to have: with an argument it exits, and without one it waits. */
#include <unistd.h>

int main(int count, char **words) { return words[count - 1] == words[0] ? pause() : 0; }
