// What the stand-in for the driver offers the one for NCCL.
extern "C" {
void stand_in_add(const char *name, long amount);
long stand_in_count(const char *name);
int stand_in_device();
}
