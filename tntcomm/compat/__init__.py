"""The interfaces of Horovod, Cray's ml_comm and Tarantella, mapped onto tntcomm."""
